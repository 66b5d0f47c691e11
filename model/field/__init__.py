"""The 3D language field: cameras, Gaussians, building and querying."""
