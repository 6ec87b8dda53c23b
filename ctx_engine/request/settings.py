"""The operator's settings."""

from pathlib import Path
from typing import Annotated, get_args

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource

from ctx_engine.request.errors import InputError
from ctx_engine.request.options import Eviction, Feature, Method, Options

ENV_PREFIX = "CTX_ENGINE_"


def _split_list(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class Settings(Options):
    """The defaults for `ctx`, and the limits. The constructor ignores the environment."""

    allow: Annotated[frozenset[Feature], BeforeValidator(_split_list)] = Field(
        default=frozenset(), description="features that requests may use: probe, salience, entropy, question, anywhere"
    )
    max_documents: int = Field(default=1024, ge=1, le=16_384, description="per request")
    max_characters: int = Field(default=8_000_000, ge=1, description="of a request's documents together")
    eviction: Eviction = Field(default="reuse", description="reuse, or lru to leave eviction to vLLM")
    window: int = Field(default=32, ge=1, le=256, description="waiting requests that the planner sees")
    max_overtakes: int = Field(default=8, ge=0, description="later requests that may be admitted before one")
    displacement_price: float = Field(
        default=0.1, ge=0, description="share of a prompt that moving the best document from the front must save"
    )
    detect_documents: bool = Field(default=False, description="splice repeated passages of any prompt; needs anywhere")
    min_pass_tokens: int | None = Field(
        default=None, ge=0, description="tokens below which a forward pass is no faster; 512 on a GPU, 0 on a CPU"
    )
    open_webui: bool = Field(default=False, description="read Open WebUI's inline sources as documents")
    replica: str = Field(default="", description="the name that ctx.identify returns")
    calibration: Path | None = Field(default=None, description="the file that `ctx-engine calibrate` wrote")
    scorer: str = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", description="the model for `entropy`")
    salience_model: str = Field(
        default="distilbert/distilbert-base-cased-distilled-squad", description="a copy of the model for `salience`"
    )
    cross_encoder: str = Field(
        default="cross-encoder/mmarco-mMiniLMv2-L12-H384-v1", description="the model for `question`"
    )
    scorer_device: str | None = Field(default=None, pattern=r"^(cpu|cuda(:\d+)?)$", description="cpu or cuda:N")

    @classmethod
    def from_environment(cls) -> "Settings":
        """Reads each field from the variable `CTX_ENGINE_<FIELD>`."""
        try:
            return cls.model_validate(EnvSettingsSource(_Variables)())
        except ValidationError as error:
            cause = InputError.from_pydantic("", error)
            raise InputError(ENV_PREFIX + cause.field.partition("[")[0].upper(), cause.problem) from None

    @property
    def text_method(self) -> Method:
        """The method where there is no question, and `allow` does not decide. A named `scorer` means `entropy`."""
        if self.compress and self.compress != "question":
            return self.compress
        return "entropy" if "scorer" in self.model_fields_set else "salience"

    def merge_options(self, ctx: object) -> Options:
        """Returns these defaults, overridden by a request's `ctx`. A null is the same as no value."""
        options = self if ctx is None else self._validate_options(ctx)
        if options.keep != 1 and options.compress is None:
            return options.model_copy(update={"compress": self._select_method(options)})
        if options.keep == "auto" and options.by_question:
            raise InputError("ctx.keep", 'must be a number under compress=question; got "auto"')
        return options

    def _select_method(self, options: Options) -> Method:
        """Returns the allowed method that keeps the most answers."""
        methods: list[Method] = ["salience", "entropy"]
        if options.keep != "auto" and options.reuse == "prefix":
            methods.insert(0, "question")
        return next((method for method in methods if method in self.allow), self.text_method)

    def _validate_options(self, ctx: object) -> Options:
        if not isinstance(ctx, dict):
            raise InputError("ctx", "must be an object")
        defaults = {name: getattr(self, name) for name in self.model_fields_set if name in Options.model_fields}
        overrides = {name: value for name, value in ctx.items() if value is not None}
        try:
            return Options.model_validate(defaults | overrides, strict=True)
        except ValidationError as error:
            raise InputError.from_pydantic("ctx", error) from None


def describe_settings() -> str:
    lines = ["ctx-engine's settings are environment variables, shown here with their defaults:"]
    for name, field in sorted(Settings.model_fields.items(), key=lambda item: not item[1].description):
        choices = [choice for choice in get_args(field.annotation) if isinstance(choice, str)]
        default = "" if field.default in (None, frozenset()) else field.default
        description = field.description or f"the default of ctx.{name}{': ' * bool(choices)}{', '.join(choices)}"
        lines.append(f"  {f'{ENV_PREFIX}{name.upper()}={default}':35}  {description}")
    return "\n".join(lines)


class _Variables(BaseSettings, Settings, env_prefix=ENV_PREFIX, env_ignore_empty=True, enable_decoding=False):  # type: ignore[misc]
    """The same fields, as pydantic-settings finds them in the environment."""
