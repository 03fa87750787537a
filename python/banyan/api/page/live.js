// The Live panel and the status light, from /metrics and /ready.

import { Chart } from "./chart.js";
import { byId } from "./dom.js";

const POLL_MS = 1000;
const PATIENCE_SECONDS = 10;

// `read` gets the sums of the newest scrape, and how much each has grown since the one before.
const meanMs = (name) => (_, grown) => [(1000 * grown(`${name}_sum`)) / grown(`${name}_count`)];
const CHARTS = [
  ["Throughput", ["tokens/s"], 10, (_, grown) => [grown("generation_tokens_total") / grown("time")]],
  ["Time to first token", ["ms"], 10, meanMs("time_to_first_token_seconds")],
  ["Time between tokens", ["ms"], 1, meanMs("inter_token_latency_seconds")],
  ["Requests", ["running", "waiting"], 5, (now) => [now.num_running_reqs, now.num_queue_reqs]],
  ["KV in use", ["%"], 1, (now) => [100 * now.token_usage]],
  ["Prefix cache hits", ["%"], 100, (now) => [100 * now.cache_hit_rate]],
].map(([title, units, leastTop, read]) => ({ chart: new Chart(title, units, leastTop), read }));

/** Each metric, summed over its labels. */
function parse(text) {
  const sums = { time: performance.now() / 1000 };
  for (const line of text.split("\n")) {
    const name = /^(?:sglang:)?([\w:]+)/.exec(line)?.[1];
    if (name) sums[name] = (sums[name] ?? 0) + Number(line.slice(line.lastIndexOf(" ")));
  }
  return sums;
}

let previous;

function plot(now) {
  if (previous && now.process_start_time_seconds !== previous.process_start_time_seconds) {
    // Behind a balancer the charts stay with one replica, for as long as it answers.
    if (now.time - previous.time < PATIENCE_SECONDS) return;
    previous = undefined;
  }
  const grown = (name) => now[name] - previous?.[name];
  for (const { chart, read } of CHARTS) chart.add(now.time, read(now, grown));
  previous = now;
}

async function poll(onReady) {
  const get = (path) => fetch(path, { signal: AbortSignal.timeout(1000 * PATIENCE_SECONDS) });
  const light = byId("status");
  try {
    const [ready, metrics] = await Promise.all([get("ready"), get("metrics")]);
    if (metrics.ok) plot(parse(await metrics.text()));
    if (ready.ok && light.className !== "up") onReady();
    light.className = ready.ok ? "up" : "waiting";
    light.textContent = ready.ok ? "Ready" : (await ready.json()).error.message.replace(/\.$/, "");
  } catch {
    Object.assign(light, { className: "down", textContent: "Unreachable" });
  }
}

/** `onReady` is called each time that the server becomes ready. */
export async function startLive(onReady) {
  byId("charts").append(...CHARTS.map(({ chart }) => chart.node));
  for (;;) {
    if (!document.hidden) await poll(onReady);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
