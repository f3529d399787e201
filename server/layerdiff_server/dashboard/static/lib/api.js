// Talking to the server.
import * as address from "lib/address.js";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Have the page replace all that it shows with a message. */
export function withdraw(title, message) {
  dispatchEvent(Object.assign(new Event("withdrawn"), { title, message }));
}

export const url = (path, values = {}) => address.link(`api/v1/${path}`, values);

export async function request(method, path, { values = {}, body = undefined } = {}) {
  let response;
  try {
    response = await fetch(url(path, values), {
      method,
      headers: {
        "X-Requested-With": "layerdiff",
        ...(body && { "Content-Type": "application/json" }),
      },
      body: body && JSON.stringify(body),
    });
  } catch {
    throw new ApiError("The server does not answer. Check that `layerdiff serve` is running.", 0);
  }
  if (response.status === 401) {
    const message = "You are signed out. Reload the page to sign in.";
    withdraw("Signed out", message);
    throw new ApiError(message, 401);
  }
  if (!response.ok) {
    const problem = await response.json().catch(() => ({}));
    const fallback = `The server answered ${response.status}. Its log has the cause.`;
    throw new ApiError(problem.detail ?? fallback, response.status);
  }
  return response.status === 204 ? null : response.json();
}

export const get = (path, values) => request("GET", path, { values });

/** Wrap a loader so that a slow answer never overwrites a newer one: it gives null instead. */
export function latestOnly(load) {
  let newest = 0;
  return async (...args) => {
    const turn = ++newest;
    try {
      const result = await load(...args);
      return turn === newest ? result : null;
    } catch (error) {
      if (turn === newest) throw error;
      return null;
    }
  };
}
