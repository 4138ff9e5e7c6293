"""aloft's scheduler for vLLM. It is vLLM's own, with two things added.

It tells the worker which tokens each step computed for which request, which is what cost is shared by and how a frozen
engine is noticed. And it resumes an answer that another engine began, with its grammar in the right place.

vLLM calls this interface unstable, so each version that aloft supports is tested against it.
"""

import json
import os
import re
import socket
from pathlib import Path
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

FOLDER = Path(os.environ["ALOFT_ENGINE_FOLDER"])
JOB = re.compile(r"aloft-(\d+)")
RESUME, SAY_AGAIN = "aloft_resume", "aloft_say_again"
WAITING_FOR_GRAMMAR = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


class Reporting(Scheduler):  # type: ignore[misc]
    """Sends the worker a line of JSON for each step."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.begun: set[str] = set()
        # Steps may overlap, so each one's work is kept from its scheduling until its output.
        self.work_by_step: dict[int, list[dict[str, int]]] = {}
        self.preemptions = 0
        self.worker = socket.socket(socket.AF_UNIX)
        self.worker.connect(str(FOLDER / "steps.sock"))
        kv_tokens = self.cache_config.kv_cache_size_tokens or self.max_model_len * self.max_num_running_reqs
        limits = {"context": self.max_model_len, "kv_tokens": kv_tokens, "batch_sequences": self.max_num_running_reqs}
        self.tell({"limits": limits})

    def tell(self, line: dict[str, Any]) -> None:
        self.worker.sendall(json.dumps(line).encode() + b"\n")

    def _update_after_schedule(self, output: Any) -> None:
        self.begun -= output.finished_req_ids
        self.preemptions += len(output.preempted_req_ids or ())
        if output.num_scheduled_tokens:
            work = (self.work_of(self.requests[name], tokens) for name, tokens in output.num_scheduled_tokens.items())
            self.work_by_step[id(output)] = [each for each in work if each]
            self.tell_of_new_requests(output)
        super()._update_after_schedule(output)

    def work_of(self, request: Any, tokens: int) -> dict[str, int] | None:
        if not (job := JOB.search(request.request_id)):
            return None
        computed = request.num_computed_tokens
        # After a preemption, the answer so far is computed again as a prompt is.
        is_prefill = computed < request.num_prompt_tokens or computed + 1 < request.num_tokens
        return {"job": int(job[1]), "prefill" if is_prefill else "decode": tokens}

    def tell_of_new_requests(self, output: Any) -> None:
        """Their wait in the queue ends as their first step begins."""
        names = [new.req_id for new in output.scheduled_new_reqs if new.req_id not in self.begun]
        self.begun.update(names)
        jobs = ((JOB.search(name), self.requests[name].num_computed_tokens) for name in names)
        if begun := [{"job": int(job[1]), "cached": cached} for job, cached in jobs if job]:
            self.tell({"begun": begun})

    def update_from_output(self, output: Any, model_output: Any) -> Any:
        if work := self.work_by_step.pop(id(output), None):
            self.tell({"step": {"work": work, "kv_usage": self.get_kv_cache_usage(), "preemptions": self.preemptions}})
            self.preemptions = 0
        return super().update_from_output(output, model_output)


class Resuming(Scheduler):  # type: ignore[misc]
    """Carries on from the tokens in a request's RESUME, by making them the end of its prompt."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.to_say_again: dict[str, list[int]] = {}

    def add_request(self, request: Any) -> None:
        if request.status != WAITING_FOR_GRAMMAR:
            self.resume(request)
        super().add_request(request)

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        was_compiling = request.status == WAITING_FOR_GRAMMAR
        may_run: bool = super()._handle_blocked_waiting_request(request)
        if may_run and was_compiling and not self.resume(request):
            request.status = WAITING_FOR_GRAMMAR
            request.structured_output_request.grammar = ValueError("the grammar rejects the answer so far")
            return bool(super()._handle_blocked_waiting_request(request))
        return may_run

    def resume(self, request: Any) -> bool:
        """False if the request's grammar rejects the tokens."""
        extra = request.sampling_params and request.sampling_params.extra_args or {}
        if not (tokens := [int(token) for token in extra.pop(RESUME, ())]):
            return True
        # They pass as output first, so that a reasoning parser starts the grammar where it did the first time.
        for token in tokens:
            request.append_output_token_ids(token)
            if not self.structured_output_manager.accept_tokens(request, [token]):
                return False
        request._output_token_ids.clear()
        request.prompt_token_ids = request.prompt_token_ids + tokens
        request.num_prompt_tokens += len(tokens)
        request.max_tokens = request.sampling_params.max_tokens = max(request.max_tokens - len(tokens), 1)
        request.sampling_params.min_tokens = max(request.sampling_params.min_tokens - len(tokens), 0)
        if extra.get(SAY_AGAIN):
            self.to_say_again[request.request_id] = tokens
        return True

    def update_from_output(self, output: Any, model_output: Any) -> Any:
        """vLLM's parsers get the whole answer, so a tool call that is resumed in its middle is still a tool call."""
        by_client = super().update_from_output(output, model_output)
        if self.to_say_again:
            for each in (each for outputs in by_client.values() for each in outputs.outputs if each.new_token_ids):
                each.new_token_ids = self.to_say_again.pop(each.request_id, []) + each.new_token_ids
            self.to_say_again = {name: tokens for name, tokens in self.to_say_again.items() if name in self.requests}
        return by_client


class AloftScheduler(Reporting, Resuming):
    """For an engine that waits for each step, as on a CPU."""


class AloftAsyncScheduler(Reporting, Resuming, AsyncScheduler):  # type: ignore[misc]
    """For an engine that schedules a step while the last one runs."""


def scheduler(vllm_config: Any, **arguments: Any) -> Any:
    """What `--scheduler-cls` names, since only vLLM knows which of the two it needs."""
    if vllm_config.structured_outputs_config.backend == "guidance":
        use_the_gateways_vocabulary()
    chosen = AloftAsyncScheduler if vllm_config.scheduler_config.async_scheduling else AloftScheduler
    return chosen(vllm_config=vllm_config, **arguments)


class Vocabulary:
    """The bytes of each token as the gateway reads them, in the form that llguidance takes."""

    def __init__(self, tokenizer: Any) -> None:
        shared = json.loads((FOLDER / "vocabulary.json").read_text())
        self.tokenizer = tokenizer
        self.tokens = [bytes(token) for token in shared["tokens"]]
        self.special_token_ids: list[int] = shared["end_tokens"]
        for token in self.special_token_ids:
            self.tokens[token] = b"<end%d>" % token
        self.eos_token_id, self.bos_token_id = self.special_token_ids[0], None

    def __call__(self, text: str) -> list[int]:
        # llguidance passes bytes instead, unless they are refused.
        return list(self.tokenizer.encode(text + "", add_special_tokens=False))


def use_the_gateways_vocabulary() -> None:
    """To vLLM, no literal in a grammar can match an added token such as `<tool_call>` or `</think>`."""
    import llguidance
    from vllm.v1.structured_output.backend_guidance import GuidanceBackend

    stock = GuidanceBackend._build_ll_tokenizer

    def build(tokenizer: Any, size: int) -> Any:
        if not (FOLDER / "vocabulary.json").exists():
            return stock(tokenizer, size)
        vocabulary = Vocabulary(tokenizer)
        size = max(size, len(vocabulary.tokens))
        vocabulary.tokens += [b""] * (size - len(vocabulary.tokens))
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=vocabulary.special_token_ids)

    GuidanceBackend._build_ll_tokenizer = staticmethod(build)
