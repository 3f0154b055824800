"""Rules that orthogonalize, which need matrix products between two element-wise stages."""
