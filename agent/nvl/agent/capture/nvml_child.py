"""The NVML child process of a capture, which answers with the calls that a reading makes."""

from nvl.agent.capture.nvml_calls import record_nvml
from nvl.agent.gpus.nvml import Pynvml
from nvl.agent.gpus.nvml_child import serve

if __name__ == "__main__":
    serve(lambda: record_nvml(Pynvml()))
