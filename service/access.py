def add_access_control(app, core): ...


def key_owner(scope):
    return None
