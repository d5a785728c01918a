// The sign-in form.

import {isAuthenticationError} from "../api.js";
import {createElement} from "../dom.js";
import {renderBrand} from "./header.js";

const focusElement = element => element?.focus();

/** `error` is the failure of the last attempt, if any. `onSubmit` is called with the text that the user entered. */
export function renderSignInForm(error, onSubmit) {
  function handleSubmit(event) {
    event.preventDefault();
    onSubmit(new FormData(event.currentTarget).get("token"));
  }

  const message = isAuthenticationError(error) ? "The token is invalid." : `Sign-in failed: ${error?.message}.`;
  const input = createElement("input",
    {name: "token", type: "password", autocomplete: "one-time-code", required: true, ref: focusElement});
  return createElement("main", createElement("form.card", {id: "sign-in", onSubmit: handleSubmit},
    renderBrand(),
    createElement("h1", "Sign in"),
    createElement("p.secondary",
      "Enter the setting ", createElement("code", "dashboard.token"),
      ". If it is unset, paste the link that the evaluate worker logs at startup."),
    createElement(".lookup", createElement("label", "Token or link", input), createElement("button", "Open")),
    error && createElement("p.negative", {role: "alert"}, message)));
}
