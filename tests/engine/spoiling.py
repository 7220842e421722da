"""Changes to a model's config, for negative controls. Each returns a function of the config."""

from dataclasses import replace


def with_model(**changes):
    return lambda config: replace(config, **changes)


def with_experts(**changes):
    return lambda config: replace(config, experts=replace(config.experts, **changes))


def with_routing(**changes):
    return lambda config: with_experts(routing=replace(config.experts.routing, **changes))(config)


def with_mixers(**changes):
    """Change each mixer in which the first of these fields is set. A function maps old to new."""

    def changed(mixer):
        if not getattr(mixer, next(iter(changes)), None):
            return mixer
        new = {k: v(getattr(mixer, k)) if callable(v) else v for k, v in changes.items()}
        return replace(mixer, **new)

    return lambda config: replace(
        config, layers=tuple(replace(each, mixer=changed(each.mixer)) for each in config.layers)
    )
