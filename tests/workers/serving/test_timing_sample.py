from random import Random

from pathrank.serving.timing_sample import TimingSample


def test_first_requests_of_each_window_are_sampled_for_each_model():
    sample = TimingSample(50, Random(0))
    for now in (0, 61):
        for version in "ab":
            assert all(sample.should_sample(version, now) for _ in range(50))
            assert sum(sample.should_sample(version, now) for _ in range(50)) < 10


def test_idle_time_does_not_enlarge_the_sample_of_a_later_burst():
    sample = TimingSample(1, Random(0))
    sample.should_sample("a", 0)
    assert sum(sample.should_sample("a", 50 + index / 100) for index in range(200)) < 40


def test_bursts_are_sampled_uniformly_at_two_per_second():
    sample = TimingSample(1, Random(0))
    counts_by_burst_quarter = [0] * 4
    # One hour of bursts: 20 requests every 0.1 s.
    for burst_index in range(36_000):
        for request_index in range(20):
            counts_by_burst_quarter[request_index // 5] += sample.should_sample("a", burst_index / 10)
    assert 1.8 < sum(counts_by_burst_quarter) / 3600 < 2.4
    assert max(counts_by_burst_quarter) < 1.1 * min(counts_by_burst_quarter)


def test_every_request_is_sampled_at_low_request_rate():
    sample = TimingSample(1, Random(0))
    assert all(sample.should_sample("a", second) for second in range(300))
