// A web worker that reads a log and searches it, so that the page has only to show the result.
//
// It is given a `jobId` and a `search`. It posts both back with `Transcript.view`, `isPartial`, and a
// `state`: "loading", "live", "waiting", "unreachable", "ended", or "trouble" along with the `trouble`.

import { Transcript } from "./transcript.js";

const POST_MILLISECONDS = 150;
const RETRY_MILLISECONDS = 2000;
const FEW_LINES = 500; // if the log's end has fewer, progress bars have filled it, and all is read

let wanted = { jobId: null, search: "" };
let reading = null;
let posting = null;

onmessage = ({ data }) => {
  const isSameLog = data.jobId === wanted.jobId;
  wanted = data;
  const canGoOn = isSameLog && reading?.isCaughtUp && (data.search || reading.view !== "search");
  if (canGoOn && reading.transcript.search(data.search)) postSoon();
  else read(data.search ? "search" : "end");
};

async function read(view) {
  reading?.stop.abort();
  reading = null;
  if (!wanted.jobId) return;
  const transcript = new Transcript(wanted.search);
  const own = (reading = { view, transcript, stop: new AbortController(), state: "loading" });
  let trouble = "the connection was lost";
  try {
    const url = `stream-log?job_id=${encodeURIComponent(wanted.jobId)}&view=${view}`;
    const answer = await fetch(url, { signal: own.stop.signal });
    if (!answer.ok) trouble = (await answer.json()).message;
    for await (const [name, data] of answer.ok ? eventsOf(answer) : []) {
      if (own !== reading) return;
      if (name === "trouble") trouble = data;
      else take(name, data);
    }
  } catch (error) {
    if (error instanceof TypeError) trouble = "the monitor cannot be reached";
  }
  if (own !== reading || own.state === "ended") return;
  Object.assign(own, { state: "trouble", trouble });
  postSoon();
  setTimeout(() => own === reading && read(wanted.search ? "search" : "end"), RETRY_MILLISECONDS);
}

function take(name, data) {
  const { transcript } = reading;
  if (name === "") transcript.write(data);
  else if (name === "note") transcript.note(data);
  else if (name === "partial") transcript.isPartial = true;
  else {
    const isFirst = !reading.isCaughtUp;
    if (isFirst && transcript.isPartial && transcript.view().lines.length < FEW_LINES) return read("whole");
    Object.assign(reading, { isCaughtUp: true, state: name === "end" ? "ended" : data });
  }
  if (wanted.search && transcript.isPartial) read("search");
  else if (reading.isCaughtUp) postSoon();
}

async function* eventsOf(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done;) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const [heading, name = ""] = /^(?:event: (\w+)\n)?data: /.exec(event);
      yield [name, JSON.parse(event.slice(heading.length))];
    }
  }
}

/** Until a new reading has caught up, the page keeps the lines that it has. */
function postSoon() {
  if (posting) return (posting.isDue = true);
  if (!reading || reading.state === "loading") return;
  const { state, trouble, transcript, isCaughtUp } = reading;
  postMessage({
    ...wanted,
    state,
    trouble,
    isPartial: transcript.isPartial,
    ...(isCaughtUp && transcript.view()),
  });
  const own = (posting = { isDue: false });
  setTimeout(() => ((posting = null), own.isDue && postSoon()), POST_MILLISECONDS);
}
