"""The part of Muon that is not element-wise, written once for torch's arrays and for JAX's."""
