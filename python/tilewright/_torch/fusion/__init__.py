"""`accelerate(fuse=True)`: fewer launches for the blocks of transformers' decoders and of diffusers' autoencoders."""
