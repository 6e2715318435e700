"""The chat templates that come with llama.cpp."""

from scripts.llama_source import llama_source

QWEN = "Qwen3.5-4B"


def template_path(name):
    return llama_source() / "models/templates" / f"{name}.jinja"


def template_names():
    return sorted(path.stem for path in template_path(QWEN).parent.glob("*.jinja"))


def tool(name, required=None, **properties):
    properties = {key: {"description": key, **each} for key, each in properties.items()}
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"})
LAMP = tool("lamp", on={"type": "boolean"})


def qwen_call(name, **arguments):
    tags = "".join(f"<parameter={k}>\n{value}\n</parameter>\n" for k, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"
