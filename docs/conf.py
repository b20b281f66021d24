"""Sphinx's settings. `tox -e docs` builds the manual."""

import vecenv

project, release = "vecenv", vecenv.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"  # Docstrings mark code with single backticks.
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
html_show_copyright = False
html_theme_options = {"page_width": "1100px"}
