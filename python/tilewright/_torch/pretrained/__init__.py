"""Saving and opening the models of transformers and diffusers, through those libraries' own extension points."""
