"""The findings and waits as `fabricctl why --json` prints them."""

from typing import Any

import msgspec

from fabric_core.waits import SourceLine
from fabricctl.hangs.causes import Finding
from fabricctl.hangs.graph import Endpoint


def report_as_json(
    findings: list[Finding], endpoints: list[Endpoint], silent: dict[str, str], stacks: bool
) -> dict[str, Any]:
    return {
        "schema": 1,
        "findings": [_finding_as_json(finding) for finding in findings],
        "endpoints": [_endpoint_as_json(endpoint, stacks) for endpoint in endpoints],
        "silent_nodes": silent,
    }


def _line_as_json(frame: SourceLine | None) -> dict[str, Any]:
    if frame and frame.offset:
        return {
            "file": None,
            "line": None,
            "function": frame.function or None,
            "binary": frame.file,
            "offset": frame.offset,
        }
    return {name: getattr(frame, name, None) for name in ("file", "line", "function")}


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    return {name: getattr(finding, name) for name in ("kind", "problem", "text", "endpoints", "held_up")}


def _endpoint_as_json(endpoint: Endpoint, stacks: bool) -> dict[str, Any]:
    asdict = msgspec.structs.asdict
    described = {
        "address": endpoint.address,
        "uid": endpoint.report.uid,
        "pid": endpoint.report.pid,
        "job": endpoint.job or None,
        "rank": endpoint.rank,
        "state": endpoint.state,
        "call": endpoint.ongoing[0].site.call if endpoint.ongoing else None,
        **_line_as_json(endpoint.frame),
        "waits": [
            {name: value for name, value in asdict(wait).items() if name not in ("order", "frame")}
            | _line_as_json(wait.frame)
            for wait in endpoint.waits
        ],
        "omitted_waits": endpoint.said.omitted,
        "queued": [asdict(queued) for queued in endpoint.queued],
    }
    if stacks:
        described["stacks"] = [
            asdict(stack) | {"frames": list(map(_line_as_json, stack.frames))} for stack in endpoint.stacks
        ]
    return described
