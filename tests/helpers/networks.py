"""Networks in which every weight is random, so that the symmetry of initial weights cannot hide a wrong fusion."""

import torch

from ecam.model.model_card import ModelCard
from ecam_training.fitting.options import TrainingOptions
from ecam_training.model.network import EcamNetwork

FOUR_CLASS_CARD = ModelCard(tuple("abcd"), ("a", "c"), "ecam", "resnet18", None, logit_scale=0.7, logit_shift=0.3)


def create_random_network(class_count, backbone=TrainingOptions.backbone, architecture="ecam"):
    """Create a seeded `EcamNetwork` in training mode, with random heads and random batch norm parameters."""
    torch.manual_seed(0)
    network = EcamNetwork(class_count, backbone, architecture)
    with torch.no_grad():
        for parameter in (*network.scales.parameters(), network.fuse.weight):
            parameter.add_(0.2 * torch.randn_like(parameter))
        for norm in (module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.weight.uniform_(0.5, 1)
            norm.bias.uniform_(0, 0.5)
            norm.momentum = 1
        network(torch.randint(256, (4, 96, 96, 3)))  # sets running statistics that match the new weights
    return network
