"""Sphinx configuration: sphinx-build -W docs build/docs"""

project = "aiopipe"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

default_role = "code"  # Docstrings mark code with single backticks, as Markdown does.
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_use_ivar = True
