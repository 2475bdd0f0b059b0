import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.util.Properties;

/**
 * Usage: java Engine.java PROPERTIES print | COUNT
 *
 * Prints each record as tab-separated fields, or else the time at every COUNT-th record. No record
 * crosses into Python in the second case, so the time is Debezium's own.
 */
public class Engine {
    static long seen;

    static void print(ChangeEvent<String, String> record) {
        var line = new StringBuilder(record.destination());
        line.append('\t').append(record.key()).append('\t').append(record.value());
        for (var header : record.headers()) {
            line.append('\t').append(header.getKey()).append('=').append(header.getValue());
        }
        System.out.println(line);
    }

    public static void main(String[] args) throws Exception {
        var properties = new Properties();
        properties.load(new FileReader(args[0]));
        long count = args[1].equals("print") ? 0 : Long.parseLong(args[1]);
        var builder = DebeziumEngine.create(Json.class, Json.class, Json.class).using(properties);
        var engine = builder.notifying((records, committer) -> {
            for (var record : records) {
                if (count == 0) {
                    print(record);
                } else if (seen++ % count == 0) {
                    System.out.println(System.nanoTime() / 1e9);
                }
                committer.markProcessed(record);
            }
            committer.markBatchFinished();
        }).build();
        new Thread(() -> {
            engine.run();
            System.exit(1);
        }).start();
        System.in.read();  // Closed when the caller ends, even if it is killed.
        Runtime.getRuntime().halt(0);
    }
}
