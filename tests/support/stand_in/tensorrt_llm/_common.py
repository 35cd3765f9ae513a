from types import SimpleNamespace

_NET = SimpleNamespace(plugin_config=None)


def default_net():
    return _NET
