-- Prints wrk's figures as JSON. If BENCH_PATHS names a file, wrk sends the JSON patch in BENCH_BODY once to each
-- path in that file, and stops. BENCH_PAUSE is the number of milliseconds between requests.
local paths, sent, answered = {}, -1, 0 -- wrk builds one request that it never sends

if os.getenv("BENCH_PATHS") then
  for path in io.lines(os.getenv("BENCH_PATHS")) do paths[#paths + 1] = path end
  wrk.headers["Content-Type"] = "application/json-patch+json"
  function request()
    sent = sent + 1
    if sent > #paths then return wrk.format("GET", "/livez") end
    return wrk.format("PATCH", paths[math.max(sent, 1)], nil, os.getenv("BENCH_BODY"))
  end
  function response()
    answered = answered + 1
    if answered >= #paths then wrk.thread:stop() end
  end
end

if os.getenv("BENCH_PAUSE") then
  function delay() return tonumber(os.getenv("BENCH_PAUSE")) end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests":%d,"rate":%f,"median":%f,"worst":%f,"errors":%d}', summary.requests,
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1000, latency.max / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
