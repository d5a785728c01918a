// A component that polls one API route for as long as it is rendered and the tab is visible.

import {buildApiUrl, sendRequest} from "../api.js";
import {Component, h} from "../vendor/preact.js";

class Poller extends Component {
  // `url` is that of the last completed request.
  state = {data: null, error: null, url: null};
  #timer;
  #latestRequestId = 0;

  componentDidMount() {
    document.addEventListener("visibilitychange", this.#handleVisibilityChange);
    this.#refreshData();
  }

  componentDidUpdate(previousProps) {
    if (previousProps.url !== this.props.url) this.#refreshData();
  }

  componentWillUnmount() {
    document.removeEventListener("visibilitychange", this.#handleVisibilityChange);
    this.#cancelRefresh();
  }

  render({url, renderResult}, {data, error}) {
    return renderResult({data, error, isCurrent: url === this.state.url});
  }

  #handleVisibilityChange = () => {
    if (!document.hidden && this.props.intervalMs) this.#refreshData();
  };

  /** Cancels the scheduled request, and discards the response to a pending one. */
  #cancelRefresh() {
    clearTimeout(this.#timer);
    this.#latestRequestId++;
  }

  async #refreshData() {
    this.#cancelRefresh();
    const requestId = this.#latestRequestId;
    const {url, intervalMs, timeoutMs} = this.props;
    const {data, error = null} = await sendRequest(url, {timeoutMs}).then(data => ({data}), error => ({error}));
    if (requestId !== this.#latestRequestId) return;
    // After a failure the previous data remains, unless it belongs to another URL.
    const keepsData = error && url === this.state.url;
    this.setState(keepsData ? {error} : {data, error, url});
    if (!document.hidden && intervalMs) this.#timer = setTimeout(() => this.#refreshData(), intervalMs);
  }
}

/**
 * Polls `route`, and renders `renderResult({data, error, isCurrent})`. `data` is null until the first response. If
 * `intervalMs` is null, the request is not repeated. When `query` changes, the previous data stays, with `isCurrent`
 * false, while the new data loads. When `key` changes, it is dropped at once.
 */
export function createPoller({route, query = {}, key = route, intervalMs = 3000, timeoutMs = 20_000}, renderResult) {
  return h(Poller, {key, url: buildApiUrl(route, query), intervalMs, timeoutMs, renderResult});
}
