"""Detection of the field of view on the screen of an endoscopy processor. `detector` describes the algorithm."""
