import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Gives topics whose names start with "managed" limits of the kinds that managed Kafka services have. */
public class ManagedPolicy implements CreateTopicPolicy {
    private static final int MOST_PARTITIONS = 32;
    private static final Set<String> FIXED = Set.of("compression.type", "message.timestamp.type", "segment.ms");
    private static final Map<String, Long> LEAST =
        Map.of("segment.bytes", 52_428_800L, "max.compaction.lag.ms", 21_600_000L);
    private static final Map<String, Long> MOST = Map.of("max.message.bytes", 1_000_000L, "retention.ms", 604_800_000L);

    @Override
    public void validate(RequestMetadata request) {
        if (!request.topic().startsWith("managed")) {
            return;
        }
        if (request.numPartitions() != null && request.numPartitions() > MOST_PARTITIONS) {
            throw new PolicyViolationException("This plan allows " + MOST_PARTITIONS + " partitions");
        }
        request.configs().forEach(ManagedPolicy::check);
    }

    private static void check(String name, String value) {
        if (FIXED.contains(name)) {
            throw new PolicyViolationException("This plan does not let you set " + name);
        }
        if (LEAST.containsKey(name) && Long.parseLong(value) < LEAST.get(name)) {
            throw new PolicyViolationException("This plan needs " + name + " of at least " + LEAST.get(name));
        }
        if (MOST.containsKey(name) && Long.parseLong(value) > MOST.get(name)) {
            throw new PolicyViolationException("This plan allows " + name + " of at most " + MOST.get(name));
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
