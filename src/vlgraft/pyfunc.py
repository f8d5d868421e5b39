"""An export as an `mlflow.pyfunc` model. MLflow stores this file, and runs it to load one."""

import io
import threading
from typing import Any

from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class Answerer(PythonModel):
    def load_context(self, context: Any) -> None:
        from vlgraft import Chat

        self._chat = Chat(context.artifacts["export"])
        self._turn = threading.Lock()  # A server may call from several threads.

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        """A greedy answer for each row's `prompt` and, if it has one, the bytes of its `image`."""
        # MLflow would take annotations here for a schema.
        return [
            self._answer(row["prompt"], row.get("image")) for row in model_input.to_dict("records")
        ]

    def _answer(self, prompt: str, image: object) -> str:
        with self._turn:
            self._chat.reset()
            return self._chat.ask(prompt, [io.BytesIO(image)] if isinstance(image, bytes) else [])


set_model(Answerer())
