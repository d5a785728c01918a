// The form of a view that looks something up.

import {createElement} from "../dom.js";

/**
 * A field is {name, label, value, isRequired}. Submitting goes to `buildTargetUrl(values by name)`, or calls `onRepeat`
 * if that is the current URL.
 */
export function createLookupForm(fields, buildTargetUrl, onRepeat) {
  function handleSubmit(event) {
    event.preventDefault();
    const url = buildTargetUrl(Object.fromEntries(new FormData(event.currentTarget)));
    if (url === location.hash) onRepeat?.();
    else location.assign(url);
  }

  const labels = fields.map(({name, label, value, isRequired}) => createElement("label", label,
    createElement("input", {name, defaultValue: value, required: isRequired, autocomplete: "off", spellcheck: false,
      autocapitalize: "off"})));
  return createElement("form.card.lookup", {onSubmit: handleSubmit}, labels, createElement("button", "Look up"));
}
