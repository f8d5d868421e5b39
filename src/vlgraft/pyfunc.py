"""An export as an `mlflow.pyfunc` model. MLflow stores this file, and runs it to load one."""

import io
from typing import Any

from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class Answerer(PythonModel):
    def load_context(self, context: Any) -> None:
        from vlgraft import load_model
        from vlgraft.model.device import local_device

        model, self._processor = load_model(context.artifacts["export"])
        self._model = model.to(local_device())

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        """A greedy answer for each row's `prompt` and, if it has one, the bytes of its `image`."""
        # MLflow would take annotations here for a schema.
        return [
            self._answer(row["prompt"], row.get("image")) for row in model_input.to_dict("records")
        ]

    def _answer(self, prompt: str, image: object) -> str:
        from vlgraft import load_image

        content: Any = prompt
        if isinstance(image, bytes):
            if not hasattr(self._processor, "image_processor"):
                raise ValueError("This is a text model, so it takes no image.")
            picture = {"type": "image", "image": load_image(io.BytesIO(image))}
            content = [picture, {"type": "text", "text": prompt}]
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._model.device)
        answer = self._model.generate(**inputs)[0, inputs.input_ids.shape[1] :]
        return self._processor.decode(answer, skip_special_tokens=True).strip()


set_model(Answerer())
