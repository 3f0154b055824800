"""Many runs: which ones the protocol asks for, where they run, and the folder that keeps them."""
