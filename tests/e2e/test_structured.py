"""Sampled answers from real weights, checked by a validator that shares nothing with the grammar."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic

ANSWERS = 200


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def list_of(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SHORT = {"type": "string", "maxLength": 12}
SCHEMAS = [
    record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["glad", "sad", "東京", None, 3]}, sure={"type": "boolean"}),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}, count={"type": "integer", "multipleOf": 5}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}, address={"type": "string", "format": "ipv4"}),
    record(tags=list_of({"type": "string", "minLength": 2, "maxLength": 6}, 1, 3), note={"type": ["string", "null"]}),
    record(pet={"oneOf": [record(kind={"const": "cat"}, lives={"type": "integer"}), record(kind={"const": "fish"})]}),
    record(name=SHORT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    record(ends=list_of({"$ref": "#/$defs/point"}, 2, 2)) | {"$defs": {"point": record(x={"type": "integer"})}},
    record(**{'a "key"\\é': SHORT}),
    {"type": "array", "prefixItems": [{"type": "integer"}, SHORT], "items": False, "minItems": 2},
    {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 2},
    {"allOf": [{"type": "object", "required": ["a"]}, {"properties": {"a": {"type": "boolean"}}}]},
    None,
]


def test_every_answer_validates_unless_it_is_cut(client):
    def ask(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        strict = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
        choice = client.chat.completions.create(
            model="chat",
            messages=[{"role": "user", "content": "Make up an example, in JSON."}],
            response_format=strict if schema else {"type": "json_object"},
            max_tokens=80,
            seed=seed,
        ).choices[0]
        if choice.finish_reason == "stop":
            answer = json.loads(choice.message.content)
            jsonschema.validate(answer, schema or {"type": "object"}, format_checker=jsonschema.FormatChecker())
        return choice.finish_reason

    with ThreadPoolExecutor(64) as pool:
        reasons = list(pool.map(ask, range(ANSWERS)))
    print({reason: reasons.count(reason) for reason in set(reasons)})
    assert set(reasons) <= {"stop", "length"} and reasons.count("stop") > ANSWERS * 3 / 4


class Order(pydantic.BaseModel):
    id: pydantic.UUID4
    sender: pydantic.IPvAnyAddress
    counts: dict[Literal["apples", "pears"], pydantic.conint(ge=0, le=9)]
    sizes: pydantic.conset(Literal["small", "large"], max_length=2)


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(client):
    reply = client.chat.completions.with_raw_response.create(
        model="chat",
        messages=[{"role": "user", "content": "Make up an order, in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "order", "schema": Order.model_json_schema()}},
        temperature=0,
    )
    Order.model_validate_json(reply.parse().choices[0].message.content)
    assert reply.headers["x-aloft-unenforced"] == "response_format#/properties/sizes/uniqueItems"
