"""Muon and MuonT, and the sorting of a model's parameters that they share."""
