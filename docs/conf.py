"""Sphinx's settings for `make docs`. The source is the repository's root, so that links work as on a git host."""

from monai_conformal import __version__

project = "monai_conformal"
release = __version__
root_doc = "docs/index"
include_patterns = ["CHANGELOG.md", "CONTRIBUTING.md", "docs/**", "bundles/*/docs/README.md"]
exclude_patterns = [".*", "site"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3
myst_disable_syntax = ["html_inline"]  # or label_<finding> in a help text would be taken for a tag
smartquotes = False  # or --out would become a dash
nb_execution_mode = "off"  # the tests run the notebook

default_role = "code"
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True
python_use_unqualified_type_names = True
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False
html_static_path = html_css_files = ["site.css"]
templates_path = ["."]
html_additional_pages = {"index": "redirect.html"}
