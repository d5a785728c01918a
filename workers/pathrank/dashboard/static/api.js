// Requests to the JSON API. URLs are relative, so the page also works under a proxy's path prefix.

/** `status` is the HTTP status code, or null if there was no response. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function isAuthenticationError(error) {
  return error?.status === 401;
}

/** `query` entries with an empty string as their value are omitted. */
export function buildApiUrl(route, query) {
  return `api/${route}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value !== ""))}`;
}

/** Returns the decoded JSON body, if any. Throws ApiError if the request fails or takes longer than `timeoutMs`. */
export async function sendRequest(url, {timeoutMs = 10_000, ...options}) {
  const response = await fetch(url, {...options, signal: AbortSignal.timeout(timeoutMs)}).catch(() => {
    throw new ApiError("the evaluate worker is not responding", null);
  });
  if (response.status === 204) return null;
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw new ApiError(body?.error ?? `unexpected response with HTTP status ${response.status}`, response.status);
}
