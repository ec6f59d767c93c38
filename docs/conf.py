"""Sphinx's settings. `make docs` builds the site, and fails on any broken link."""

import dataclasses

project = "jaxppo"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", project, False
myst_heading_anchors = 3
default_role = "literal"  # Docstrings mark code as Markdown does.
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True


def setup(app):
    app.connect("autodoc-process-signature", _without_long_signatures)


def _without_long_signatures(app, what, name, value, options, signature, returned):
    """A config has a page for its fields."""
    is_config = what == "class" and dataclasses.is_dataclass(value) and hasattr(value, "build")
    return ("(**fields)", None) if is_config else None
