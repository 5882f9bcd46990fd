"""A product's own folder, which has no workspace's lines, and the releases that it goes through."""

from tests.cli.in_process import run
from tests.support.policies import append, copy_shipped

OLD, NEW = "emails:organize", "threads:organize"


def product(folder):
    copy_shipped(folder)
    roles = (folder / "roles.csv").read_text().splitlines()
    (folder / "roles.csv").write_text("".join(f"{line}\n" for line in roles if ", *" in line))
    (folder / "addresses.csv").write_text("")
    return folder


def rename(folder, old=OLD, new=NEW, *, listed=True):
    """[renamed] ends the catalog, and keeps the entries that it has."""
    catalog, _, renamed = (folder / "catalog.toml").read_text().partition("[renamed]\n")
    renamed += f'"{old}" = "{new}"\n' * listed
    (folder / "catalog.toml").write_text(catalog.replace(old, new))
    append(folder / "catalog.toml", *(["[renamed]", renamed.strip()] if renamed else []))
    (folder / "roles.csv").write_text((folder / "roles.csv").read_text().replace(old, new))
    return folder


def drop_renames(folder):
    catalog = folder / "catalog.toml"
    catalog.write_text(catalog.read_text().partition("[renamed]")[0])


def apply(folder, url, *flags, **settings):
    return run("apply", "--policies", folder, "--database", url, "--yes", *flags, **settings)


def release(folder, url, *flags, **settings):
    return apply(folder, url, "--shared-only", *flags, **settings)
