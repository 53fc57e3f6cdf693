-- For wrk: gives each request an id of its own, and checks every reply.
local before, after, expected, id, thread

function init(args)
  wrk.method = "POST"
  before, after, expected, id = args[1], args[2], args[3], tonumber(args[4])
  wrong, example = 0, ""
end

function request()
  id = id + 1
  return wrk.format(nil, nil, nil, before .. string.format("%d", id) .. after)
end

function response(status, headers, body)
  if status ~= 200 or not body:find(expected, 1, true) or body:find('"isError":%s*true') then
    wrong, example = wrong + 1, status .. " " .. body:sub(1, 500)
  end
end

function setup(only) thread = only end

function done(summary, latency)
  local errors = summary.errors
  local failed = thread:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout
  print("RESULT", summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    failed, thread:get("example"))
end
