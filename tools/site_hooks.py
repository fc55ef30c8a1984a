"""What MkDocs and mkdocstrings need to know about this repository. `mkdocs.yml` loads it."""

import logging
import re
import runpy
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
log = logging.getLogger("mkdocs.hooks")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Publishes the README, the manual and the files that they link to, under their own paths.

    The same relative links then work in the repository and on the site, and MkDocs checks them all.
    """
    paths = {ROOT / "README.md", *ROOT.glob("docs/**/*.md")}
    for page in list(paths):
        targets = re.findall(r"\]\(([^)#\s]+)", page.read_text(encoding="utf-8"))
        paths |= {(page.parent / target).resolve() for target in targets}
    paths |= {ROOT / style for style in config.extra_css}
    theme = [file for file in files if file.src_dir != config.docs_dir]
    ours = [
        File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls)
        for path in sorted(paths)
        if path.is_file() and path.is_relative_to(ROOT)
    ]
    return Files([*ours, *theme])


def on_post_build(config: MkDocsConfig) -> None:
    """Fails the build if the API reference does not show a public name."""
    public = runpy.run_path(str(ROOT / "tests/test_public_names.py"))["PUBLIC"]
    for path in (f"{module}.{name}" for module in public for name in public[module].split()):
        try:
            config.plugins["autorefs"].get_item_url(path)
        except KeyError:
            log.warning(f"{path} needs a docstring, and its module a page in docs/reference/.")


class Exports(griffe.Extension):
    """Resolves the public names that mkdocstrings, which does not run the code, gets wrong."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name != "jaxoptim":
            return
        # `adamw = wrap(factory)` has the signature and the docstring of `factory`.
        module = pkg["optimizers.optax_arguments"]
        for name, member in list(module.members.items()):
            if name in pkg.exports and isinstance(member, griffe.Attribute):
                factory = member.value.arguments[0].canonical_path
                module.set_member(name, griffe.Alias(name, factory, parent=module))
        # `schedules.cyclic` is a class, although a module has the same name.
        module = pkg["schedules"]
        for name in module.exports:
            if not module.members[name].is_alias:
                target = pkg.modules_collection[module.imports[name]]
                module.members[name] = griffe.Alias(name, target, parent=module)
