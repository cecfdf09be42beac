"""Toy extensions, one module each, as a contributor would write them."""
