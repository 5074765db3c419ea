"""An expense is paid once both a manager and finance approve it, before a deadline.

    uvicorn examples.approval_service:app

    curl -X PUT localhost:8000/expenses/trip --json '{"amount": 120, "reason": "Train"}'
    curl -X PUT localhost:8000/expenses/trip/manager --json '{"approved": true}'
    curl -X PUT localhost:8000/expenses/trip/finance --json '{"approved": true}'
    curl localhost:8000/expenses/trip

Stop and start the server at any point: what waits is in .flowfn/runs.db. Anyone who reaches it may
approve, so a real service would take the role from its login. It needs fastapi and uvicorn.
"""

import asyncio
from contextlib import asynccontextmanager
from typing import Literal, get_args

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from flowfn import (
    InterruptClosed,
    Outcome,
    ThreadBusy,
    ThreadConflict,
    UnknownThread,
    Worker,
    current_step,
    entrypoint,
    interrupt,
    task,
)

Role = Literal["manager", "finance"]
DAY = 24 * 3600


class Expense(BaseModel):
    amount: int = Field(gt=0)
    reason: str
    seconds_to_decide: float = Field(default=3 * DAY, gt=0, le=365 * DAY)


class Decision(BaseModel):
    approved: bool


@task
async def ask(role: str, expense: Expense) -> bool | None:
    question = f"Pay {expense.amount} for {expense.reason}?"
    seconds = expense.seconds_to_decide
    return interrupt(question, key=role, response_schema=bool, timeout=seconds, default=None)


@task
async def pay(expense: Expense) -> None:
    # A bank that is given this key pays once, even if a crash makes the step run again.
    print(f"paid {expense.amount} with key {current_step().id}", flush=True)


@entrypoint
async def approval(expense: Expense) -> str:
    decisions = await asyncio.gather(*(ask(role, expense) for role in get_args(Role)))
    if False in decisions:
        return "rejected"
    if None in decisions:
        return "expired"
    await pay(expense)
    return "paid"


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with Worker(approval):
        yield


app = FastAPI(lifespan=lifespan)


def describe(outcome: Outcome[str]) -> dict:
    return {
        "status": outcome.value if outcome.status == "done" else outcome.status,
        "waiting_for": [question.key for question in outcome.interrupts],
    }


@app.put("/expenses/{name}")
async def submit(name: str, expense: Expense) -> dict:
    # With arun(), a repeated request finds its run. The worker does all that follows the pause.
    return describe(await approval.thread(name).arun(expense))


@app.put("/expenses/{name}/{role}", status_code=202)
async def decide(name: str, role: Role, decision: Decision) -> dict:
    return describe(await approval.thread(name).aanswer(decision.approved, to=role, by=role))


@app.get("/expenses/{name}")
async def show(name: str) -> dict:
    return describe(await approval.thread(name).aoutcome())


@app.exception_handler(UnknownThread)
async def not_found(request, error) -> JSONResponse:
    return JSONResponse({"detail": "There is no such expense."}, 404)


@app.exception_handler(InterruptClosed)
@app.exception_handler(ThreadBusy)
@app.exception_handler(ThreadConflict)
async def conflict(request, error) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 409)
