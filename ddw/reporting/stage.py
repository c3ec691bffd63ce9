def report(settings, team):
    pass
