"""Keeps requests whose load failed from deadlocking vLLM's queues.

With a window, computing a prompt takes more blocks than its load was admitted with. vLLM leaves
such a request at the head of the queue of block holders, and stops there if it does not fit, so the
loads behind it would keep their blocks for ever. Told once to wait, it moves to the ordinary queue.

Its blocks stay reserved there, and a load ahead of it might never fit beside them. So the other
waiting requests, which it had precedence over before the move, wait until it has started.
"""

from vllm.v1.request import Request


class Recomputes:
    def __init__(self) -> None:
        self._has_moved: dict[str, bool] = {}
        self._moving: list[Request] = []

    def add(self, request_id: str) -> None:
        self._has_moved[request_id] = False

    def discard(self, request_id: str) -> None:
        """The request has started or ended."""
        self._has_moved.pop(request_id, None)

    def take_turn(self, request: Request) -> bool:
        """Returns whether a waiting request may be matched in this step."""
        if request.request_id not in self._has_moved:
            return not self._has_moved
        if self._has_moved[request.request_id]:
            return True
        self._has_moved[request.request_id] = True
        # While this is set, vLLM discards a connector's answer, even "wait".
        request.has_failed_kv_load = False
        self._moving.append(request)
        return False

    def end_step(self) -> None:
        while self._moving:
            self._moving.pop().has_failed_kv_load = True
