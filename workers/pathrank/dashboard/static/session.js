// Exchanges the token for a session cookie, which all tabs share. The page itself stores no token.

import {ApiError, sendRequest} from "./api.js";

const SESSION_URL = "api/session";
const TOKEN_FRAGMENT_PREFIX = "#token=";
const VALID_TOKEN = /^[!-~]+$/;

/** `text` is the token, or the link that a worker logs, which ends with the token. Throws ApiError on a failure. */
export async function createSession(text) {
  const token = text.split(TOKEN_FRAGMENT_PREFIX).at(-1).trim();
  // `fetch` would throw for characters that a header cannot contain, which would look like a network error.
  if (!VALID_TOKEN.test(token)) throw new ApiError("the token has invalid characters", 401);
  await sendRequest(SESSION_URL, {method: "POST", headers: {Authorization: `Bearer ${token}`}});
}

export async function deleteSession() {
  await sendRequest(SESSION_URL, {method: "DELETE"});
}

/** Removes the token from the URL, so that the address can be shared, and returns it. Returns null if there is none. */
export function extractTokenFromUrl() {
  if (!location.hash.startsWith(TOKEN_FRAGMENT_PREFIX)) return null;
  const token = location.hash.slice(TOKEN_FRAGMENT_PREFIX.length);
  history.replaceState(null, "", location.pathname);
  return token;
}
