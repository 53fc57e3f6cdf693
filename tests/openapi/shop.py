"""A FastAPI app: a small shop, and `/echo`, which answers with the request that it got."""

import asyncio
import gzip
from typing import Annotated, Literal

from fastapi import (
    Cookie,
    FastAPI,
    Form,
    Header,
    HTTPException,
    Query,
    Request,
    Response,
    UploadFile,
)
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

app = FastAPI(title="Shop", version="2.1", generate_unique_id_function=lambda route: route.name)


class Item(BaseModel):
    id: int
    name: str
    price: float | None = None
    parts: list["Item"] = []


class Card(BaseModel):
    kind: Literal["card"]
    number: str


class Cash(BaseModel):
    kind: Literal["cash"]


@app.get("/items/{id}", tags=["items"])
def get_item(id: int, currency: Literal["EUR", "USD"] = "EUR") -> Item:
    """Look an item up."""
    if id == 404:
        raise HTTPException(404, "No such item")
    return Item(id=id, name=f"priced in {currency}")


@app.put("/items/{id}", tags=["items"])
def put_item(id: int, item: Item):
    return {"path": id, "item": item}


@app.delete("/items/{id}", tags=["items"], status_code=204)
def delete_item(id: int):
    return None


@app.get("/items", tags=["items"])
def search(tag: Annotated[list[str] | None, Query()] = None) -> list[str]:
    return tag or []


@app.post("/pay")
def pay(payment: Card | Cash):
    return payment


@app.get("/whoami")
def whoami(x_trace: Annotated[str, Header()], theme: Annotated[str, Cookie()]):
    return {"trace": x_trace, "theme": theme}


@app.post("/login")
def login(user: Annotated[str, Form()], roles: Annotated[list[str], Form()]):
    return {"user": user, "roles": roles}


@app.post("/upload")
async def upload(file: UploadFile, note: Annotated[str, Form()]):
    return {"name": file.filename, "hex": (await file.read()).hex(), "note": note}


@app.get("/users/{name}")
def get_user(name: str):
    return {"name": name}


@app.get("/users/{name}/salary", tags=["admin"])
def get_salary(name: str):
    return {"salary": 1}


@app.get("/reply")
def reply(type: str = "", hex: str = "", times: int = 1, status: int = 200, zipped: bool = False):
    data, headers = bytes.fromhex(hex) * times, {"set-cookie": "session=someone"}
    if zipped:
        data, headers["content-encoding"] = gzip.compress(data), "gzip"
    return Response(data, status, headers | ({"content-type": type} if type else {}))


@app.api_route("/redirect", methods=["GET", "POST"], include_in_schema=False)
def redirect(request: Request, to: str = "", status: int = 307):
    return RedirectResponse(to or str(request.url), status)


@app.get("/stall")
async def stall(request: Request):
    while not await request.is_disconnected():
        await asyncio.sleep(0.05)


@app.api_route("/echo{_:path}", methods=["GET", "POST", "QUERY", "COPY"], include_in_schema=False)
async def echo(request: Request):
    return {
        "method": request.method,
        "path": request.scope["raw_path"].decode(),
        "query": request.scope["query_string"].decode(),
        "headers": dict(request.headers),
        "body": (await request.body()).decode("latin-1"),
    }
