import os

import pytest

os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_SECRET_ACCESS_KEY="testing",
    HF_HUB_OFFLINE="1",
    NVIDIA_TF32_OVERRIDE="0",  # Or fp32 convolutions on a GPU would not match those on the CPU.
    OMP_NUM_THREADS="1",  # Tiny models gain nothing from threads, and test workers share the cores.
)
for name in ("AWS_PROFILE", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "PREFECT_API_URL"):
    os.environ.pop(name, None)

from vlgraft.environment import quiet_dependencies  # noqa: E402

quiet_dependencies()


@pytest.fixture(autouse=True)
def pillow_as_it_comes(monkeypatch):
    """Importing lmms-eval makes Pillow accept half an image, in the whole process."""
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", False)
