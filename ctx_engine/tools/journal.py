"""Records a server's responses in a file, so that an interrupted run can resume."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ctx_engine.api.client import RequestResult, TrafficConfig, get_first_model, send_requests
from ctx_engine.request.errors import InputError
from ctx_engine.request.files import parse_object

HEADER = b'{"format": "ctx-engine journal", "version": 1}'


@dataclass(frozen=True)
class Journal:
    """One line per response, keyed by a hash of the model and the request. Failures are not recorded."""

    path: Path
    base_url: str
    model: str | None
    concurrency: int

    def fetch_results(
        self,
        requests: Sequence[dict[str, Any]],
        advance: Callable[[int], None],
        identities: Sequence[object] = (),
        replays_recorded: bool = False,
    ) -> list[RequestResult]:
        """`identities`, if given, are hashed in place of the requests.

        With `replays_recorded`, the recorded requests before the last pending one are sent again for one token, so that
        the server has cached what it would have without the interruption.
        """
        model, results = self.model or get_first_model(self.base_url), self._load_results()
        keys = [
            hashlib.sha256(json.dumps([model, r], sort_keys=True).encode()).hexdigest()[:32]
            for r in identities or requests
        ]
        pending = [item for item in dict(zip(keys, requests, strict=True)).items() if item[0] not in results]
        advance(len(keys) - len(pending))
        if replays_recorded and pending:
            sent = list(zip(keys, requests, strict=True))[: keys.index(pending[-1][0]) + 1]
            pending = [(key, request | {"max_tokens": 1} if key in results else request) for key, request in sent]
        with self.path.open("ab", buffering=0) as file:

            def record_result(index: int, result: RequestResult) -> None:
                if pending[index][0] in results:
                    return
                results[pending[index][0]] = result
                if not result.error:
                    file.write(json.dumps({"key": pending[index][0]} | asdict(result)).encode() + b"\n")
                advance(1)

            if pending:
                traffic = TrafficConfig(max_concurrency=self.concurrency, cache_salt=None)
                send_requests(self.base_url, [request for _, request in pending], traffic, model, record_result)
        return [results[key] for key in keys]

    def _load_results(self) -> dict[str, RequestResult]:
        with self.path.open("ab+") as file:
            file.seek(0)
            *lines, partial_line = (file.read() or HEADER + b"\n").split(b"\n")
            if not lines or lines[0].strip() != HEADER:
                raise InputError(str(self.path), "is not a journal of version 1, the only supported version")
            if file.tell():
                file.truncate(file.tell() - len(partial_line))  # drops a partially written last line
            else:
                file.write(HEADER + b"\n")
        return dict(self._parse_row(line, number) for number, line in enumerate(lines[1:], 2) if line.strip())

    def _parse_row(self, line: bytes, line_number: int) -> tuple[str, RequestResult]:
        row = parse_object(line, self.path, line_number)
        try:
            return row.pop("key"), RequestResult(**row)
        except (KeyError, TypeError):
            raise InputError(f"{self.path}:{line_number}", "is not a journal row; delete this line") from None
