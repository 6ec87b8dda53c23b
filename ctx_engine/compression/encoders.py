"""The BERT-like scorers: a sentence's relevance to a question, and a token's salience without one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification

from ctx_engine.compression import models
from ctx_engine.compression.batching import Batcher
from ctx_engine.compression.selection import TokenScores
from ctx_engine.request.errors import InputError

MAX_PASSAGE_TOKENS, MAX_QUESTION_TOKENS = 256, 96  # the question's are its last
CLS_POOLING_MODELS = ("bert", "roberta", "xlm-roberta")
SALIENCE_LAYERS, SALIENCE_QUESTION = 4, "What?"  # later layers depend on the question more than on the text


class Pairs(NamedTuple):
    """One question before each of several passages."""

    token_ids: np.ndarray  # [pair, token], padded
    lengths: np.ndarray
    passage_start: int


class PairEncoder:
    """Thread-safe. Concurrent calls share batches. No Python runs per pair."""

    def __init__(self, auto_class: type[AutoModel], name: str, device: str | None, **overrides: object) -> None:
        self._model, self.tokenizer = models.load_model(auto_class, name, device, **overrides)
        self._backend = Tokenizer.from_str(
            self.tokenizer.backend_tokenizer.to_str()
        )  # its settings are not thread-safe
        self._backend.encode_special_tokens = True
        self._backend.no_truncation()
        self._backend.no_padding()
        template = self._backend.encode("a", "a")
        first, second = template.sequence_ids.index(0), template.sequence_ids.index(1)
        self._opening, self._separator = template.ids[:first], template.ids[first + 1 : second]
        self._closing, self._passage_type = template.ids[second + 1 :], template.type_ids[-1]
        self._max_tokens = 2 * models.get_max_batch_tokens(self._model.device)
        self._batcher = Batcher(self._run_batch, lambda pairs: int(pairs.lengths.sum()), self._max_tokens)

    def encode_texts(self, texts: Sequence[str]) -> list[Encoding]:
        return self._backend.encode_batch(list(texts), add_special_tokens=False)

    def _run_pairs(self, question: str, passage_ids: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        """`passage_ids` are concatenated. Returns [pair, token, ...] for consecutive chunks of pairs."""
        question_ids = self._backend.encode(question[-8 * MAX_QUESTION_TOKENS :], add_special_tokens=False).ids
        prefix = [*self._opening, *question_ids[-MAX_QUESTION_TOKENS:], *self._separator]
        totals = lengths + len(prefix) + len(self._closing)
        rows = np.full((len(lengths), totals.max(initial=len(prefix))), self.tokenizer.pad_token_id, np.int32)
        rows[:, : len(prefix)] = prefix
        rows[:, len(prefix) :][np.arange(rows.shape[1] - len(prefix)) < lengths[:, None]] = passage_ids
        for offset, token_id in enumerate(self._closing, len(prefix)):
            rows[np.arange(len(rows)), lengths + offset] = token_id
        bounds = [*np.unique(totals.cumsum() // self._max_tokens, return_index=True)[1], len(rows)]
        return self._batcher([Pairs(rows[a:b], totals[a:b], len(prefix)) for a, b in pairwise(bounds)])

    @torch.inference_mode()
    def _run_batch(self, batch: list[Pairs]) -> list[np.ndarray]:
        width, counts = max(pairs.token_ids.shape[1] for pairs in batch), [len(pairs.lengths) for pairs in batch]
        rows = np.vstack([np.pad(pairs.token_ids, ((0, 0), (0, width - pairs.token_ids.shape[1]))) for pairs in batch])
        lengths = np.concatenate([pairs.lengths for pairs in batch])
        starts = np.repeat([pairs.passage_start for pairs in batch], counts)
        is_token, is_passage = np.arange(width) < lengths[:, None], np.arange(width) >= starts[:, None]
        table = np.stack(
            [np.where(is_token, rows, self.tokenizer.pad_token_id), is_token, is_passage * self._passage_type]
        )
        # Padding dominates on a CPU, and launches on a GPU.
        buckets, outputs = lengths // (8 if self._model.device.type == "cpu" else 128), []
        for is_selected in (buckets == bucket for bucket in np.unique(buckets)):
            columns = torch.from_numpy(table[:, is_selected, : lengths[is_selected].max()])
            pairs = zip(("input_ids", "attention_mask", "token_type_ids"), columns.to(self._model.device), strict=True)
            output = self._compute_output({name: x for name, x in pairs if name in self.tokenizer.model_input_names})
            outputs.append((is_selected, output))
        result = np.zeros((len(rows), max(x.size(1) for _, x in outputs), outputs[0][1].size(2)), np.float32)
        for is_selected, output in outputs:
            result[is_selected, : output.size(1)] = output.float().cpu().numpy()
        return np.split(result, np.cumsum(counts[:-1]))

    def _compute_output(self, inputs: dict[str, Tensor]) -> Tensor:
        """Returns [pair, token, value]. It may have only the first token."""
        raise NotImplementedError


class CrossEncoder(PairEncoder):
    max_passage_tokens = MAX_PASSAGE_TOKENS

    def __init__(self, name: str, device: str | None = None) -> None:
        super().__init__(AutoModelForSequenceClassification, name, device)
        if self._model.config.model_type in CLS_POOLING_MODELS:  # only token 0 needs the last feed-forward layer
            last_attention = self._model.base_model.encoder.layer[-1].attention
            last_attention.register_forward_hook(lambda _, __, output: (output[0][:, :1], *output[1:]))

    def score_tokens(self, question: str, passage_ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Returns one logit for each passage. `passage_ids` are concatenated, with at most MAX_PASSAGE_TOKENS each."""
        return np.concatenate([[], *(chunk[:, 0, 0] for chunk in self._run_pairs(question, passage_ids, lengths))])

    def score(self, question: str, passages: Sequence[str]) -> np.ndarray:
        rows = [encoding.ids[:MAX_PASSAGE_TOKENS] for encoding in self.encode_texts(passages)]
        return self.score_tokens(question, np.concatenate(rows), np.array([*map(len, rows)]))

    def _compute_output(self, inputs: dict[str, Tensor]) -> Tensor:
        return self._model(**inputs).logits[:, None, -1:]


class SalienceModel(PairEncoder):
    """A linear head on the hidden states of a question-answering model. Without a head, it returns those."""

    def __init__(self, name: str, device: str | None = None, head: np.ndarray | None = None) -> None:
        super().__init__(AutoModel, name, device, num_hidden_layers=SALIENCE_LAYERS)
        if head is not None and len(head) != self._model.config.hidden_size:
            raise InputError(
                "salience_model", f"{name} is not the model that the head of size {len(head)} was fitted to"
            )
        self._head = None if head is None else torch.from_numpy(head[:, None]).to(self._model.device)

    def score(self, texts: Sequence[str]) -> list[TokenScores]:
        """A long text is read in windows of equal length."""
        encodings = self.encode_texts(texts)
        rows = [np.array(encoding.ids, np.int32) for encoding in encodings]
        windows = [part for row in rows for part in np.array_split(row, len(row) // MAX_PASSAGE_TOKENS + 1)]
        lengths = np.array([*map(len, windows)])
        start = len(self._opening) + len(self.encode_texts([SALIENCE_QUESTION])[0]) + len(self._separator)
        outputs = (
            row for chunk in self._run_pairs(SALIENCE_QUESTION, np.concatenate(windows), lengths) for row in chunk
        )
        values = np.vstack([row[start : start + length] for row, length in zip(outputs, lengths, strict=True)])
        parts = np.split(values, np.cumsum([*map(len, rows[:-1])], dtype=int))
        ends = (np.array([end for _, end in encoding.offsets], int) for encoding in encodings)
        return [*map(TokenScores, ends, parts)]

    def _compute_output(self, inputs: dict[str, Tensor]) -> Tensor:
        inputs.pop("token_type_ids", None)
        hidden = self._model(**inputs).last_hidden_state.float()
        hidden = torch.nn.functional.rms_norm(hidden, hidden.shape[-1:])
        return hidden if self._head is None else hidden @ self._head
