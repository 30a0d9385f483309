"""Makes `python -m platform` run Twinstep.

This package hides the standard library's `platform`, which NumPy, JAX and torch import, so it
becomes that module by running its source here.
"""


def _become_the_standard_module() -> None:
    import sysconfig
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec("platform", [sysconfig.get_path("stdlib")])
    exec(spec.loader.get_code("platform"), globals())


_become_the_standard_module()
del _become_the_standard_module
