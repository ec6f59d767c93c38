"""`make accelerator`: checks and times jaxppo on a card. docs/accelerator.md describes it.

The parent process imports only the standard library, so that it never holds the card.
"""
