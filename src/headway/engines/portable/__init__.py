"""The portable engine: any device and any tensor subclass, through torch's own operations."""
