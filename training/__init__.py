"""Training and export: the only part of attnpolicy that needs PyTorch."""
