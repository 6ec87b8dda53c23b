"""The strategies by name, and what a request's options require because of them."""

from ctx_engine.request.errors import InputError
from ctx_engine.request.options import Feature, Options, Reuse
from ctx_engine.request.settings import ENV_PREFIX, Settings
from ctx_engine.reuse.anywhere import AnywhereReuse
from ctx_engine.reuse.prefix import PrefixReuse
from ctx_engine.reuse.strategy import ReuseStrategy

STRATEGIES: dict[Reuse, type[ReuseStrategy]] = {"prefix": PrefixReuse, "anywhere": AnywhereReuse}


def resolve_options(settings: Settings, ctx: object) -> Options:
    """Validates a request's `ctx` against the operator's defaults."""
    options = settings.merge_options(ctx)
    if not options.cites and (options.constrain or options.retries):
        name = "constrain" if options.constrain else "retries"
        raise InputError(f"ctx.{name}", "requires a layout that cites, provenance or quote-first; got layout=compact")
    if options.by_question and not STRATEGIES[options.reuse].is_exact:
        raise InputError("ctx.reuse", "cannot reuse documents that `compress: question` cuts for one request")
    return options


def load_server_settings() -> Settings:
    """Rejects defaults that conflict, under which every request without `ctx` would be refused."""
    settings = Settings.from_environment()
    try:
        resolve_options(settings, None)
    except InputError as error:
        raise InputError(ENV_PREFIX + error.field.removeprefix("ctx.").upper(), error.problem) from None
    if settings.detect_documents and "anywhere" not in get_allowed_features(settings):
        raise InputError(f"{ENV_PREFIX}DETECT_DOCUMENTS", f"is approximate, so it requires {ENV_PREFIX}ALLOW=anywhere")
    return settings


def get_required_features(options: Options) -> dict[Feature, str]:
    """Returns the features that the operator must allow, each with the option that requires it."""
    features: dict[Feature, str] = (
        {"probe": "probe"} if options.probe or options.probe_heads or options.probe_regions else {}
    )
    if feature := STRATEGIES[options.reuse].required_feature:
        features[feature] = "reuse"
    return features | {options.compress: "keep"} if options.compress and options.keep != 1 else features


def get_allowed_features(settings: Settings) -> frozenset[Feature]:
    """A default allows what it requires."""
    return settings.allow.union(get_required_features(settings.merge_options(None)))


def scores_excerpts(options: Options) -> bool:
    """Whether the cross-encoder chooses the excerpts, since spliced documents hardly attend to one another."""
    return bool(options.excerpts) and not STRATEGIES[options.reuse].is_exact


def uses_scorer(options: Options) -> bool:
    return options.keep != 1 or scores_excerpts(options)
