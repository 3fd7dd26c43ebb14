"""The eCAM network, its initial weights, INT8 simulation, and the safetensors model file."""
