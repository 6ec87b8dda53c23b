"""The options that a request may set."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

Order = Literal["cache", "stable", "as-sent", "u-curve", "asymmetric"]
Layout = Literal["compact", "provenance", "quote-first"]
Placement = Literal["cache", "first", "last"]
Conflicts = Literal["recency", "authority", "report-all"]
Eviction = Literal["reuse", "lru"]
Method = Literal["salience", "entropy", "question"]
Feature = Literal["probe", "salience", "entropy", "question", "anywhere"]
Keep = Annotated[float, Field(gt=0, le=1)] | Literal["auto"]
Reuse = Literal["prefix", "anywhere"]


def _describe_union(expected: str) -> WrapValidator:
    """Gives one error at the field, where pydantic gives one below it for each member."""

    def validate_value(value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"must be {expected}") from None

    return WrapValidator(validate_value)


class Options(BaseModel):
    """The `ctx` field of a request. docs/requests.md describes each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    order: Order = "cache"
    placement: Placement = "cache"
    excerpts: Annotated[int, Field(ge=0, le=4096)] | None = None
    system_split: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    budget: Annotated[int, Field(ge=1)] | None = None

    layout: Layout = "compact"
    framing: bool = False
    reminder: bool = False
    index: bool = False
    conflicts: Conflicts | None = None
    untrusted: bool = False
    constrain: bool = False
    strict: bool = False
    retries: Annotated[int, Field(ge=0, le=3)] = 0

    keep: Annotated[Keep, _describe_union('above 0 and at most 1, or "auto"')] = 1.0
    compress: Method | None = None  # `Settings.merge_options` chooses one where `keep` needs it
    spans: bool = False
    probe: bool = False
    probe_heads: bool = False
    probe_regions: Annotated[
        Literal["page", "section"] | Annotated[int, Field(ge=16)] | None,
        _describe_union('"page", "section", or a token count of at least 16'),
    ] = None
    reuse: Reuse = "prefix"
    recompute_ratio: Annotated[float, Field(ge=0, le=1)] = 0.15
    identify: bool = False

    @property
    def by_question(self) -> bool:
        return self.keep != 1 and self.compress == "question"

    @property
    def cites(self) -> bool:
        return self.layout != "compact"
