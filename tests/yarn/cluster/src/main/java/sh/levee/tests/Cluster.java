package sh.levee.tests;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.TreeMap;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ApplicationSubmissionContext;
import org.apache.hadoop.yarn.api.records.NodeId;
import org.apache.hadoop.yarn.api.records.Priority;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.api.records.ResourceOption;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.api.protocolrecords.UpdateNodeResourceRequest;
import org.apache.hadoop.yarn.server.resourcemanager.rmapp.RMApp;
import org.apache.hadoop.yarn.server.resourcemanager.rmapp.attempt.RMAppAttempt;
import org.apache.hadoop.yarn.server.resourcemanager.rmapp.attempt.RMAppAttemptState;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.SchedulerNodeReport;

/** Runs the daemons, and obeys the guest's scenarios: a line of words in, and JSON out. */
public final class Cluster {
  private static final NodeId NODE = NodeId.newInstance("10.0.2.20", 8041);
  private static final Path SPARK_LOG = Path.of("spark.log");

  private final Configuration conf = new YarnConfiguration();
  private final YarnClient client = YarnClient.createYarnClient();
  private final Map<String, Master> masters = new HashMap<>();
  private final Daemons daemons;
  private Process spark;

  private Cluster(String flavour) throws Exception {
    daemons = new Daemons(flavour.equals("secure"), flavour.equals("fair"));
    client.init(conf);
    client.start();
  }

  /** Takes {@code simple}, {@code secure} or {@code fair}. */
  public static void main(String[] arguments) {
    try {
      Cluster cluster = new Cluster(arguments[0]);
      try (ServerSocket server = new ServerSocket(7002, 8, InetAddress.getByName("192.0.2.1"))) {
        while (true) {
          cluster.serve(server.accept());
        }
      }
    } catch (Exception | LinkageError error) {
      error.printStackTrace();
      Runtime.getRuntime().halt(1);
    }
  }

  private void serve(Socket socket) {
    try (socket) {
      String line =
          new BufferedReader(new InputStreamReader(socket.getInputStream(), UTF_8)).readLine();
      Object reply;
      try {
        reply = line == null ? null : obey(line.split(" "));
      } catch (Exception error) {
        error.printStackTrace();
        reply = Map.of("error", error.toString());
      }
      new ObjectMapper().writeValue(socket.getOutputStream(), reply);
    } catch (Exception error) {
      error.printStackTrace();
    }
  }

  private Object obey(String[] words) throws Exception {
    switch (words[0]) {
      case "node":
        return node();
      case "submit":
        return submit(words[1], Integer.parseInt(words[2]));
      case "mapreduce":
        return Greedy.submit(conf);
      case "spark":
        ProcessBuilder submit = new ProcessBuilder(System.getenv("SUBMIT_SPARK"), "yarn");
        spark = submit.redirectErrorStream(true).redirectOutput(SPARK_LOG.toFile()).start();
        return null;
      case "spark-log":
        return spark.isAlive() ? null : Files.readString(SPARK_LOG);
      case "application":
        return describe(application(words[1]));
      case "heartbeat":
        return master(words[1]).heartbeat();
      case "certificate":
        return Files.readString(Path.of("certificate.pem"));
      case "ask":
        master(words[1]).ask(Long.parseLong(words[2]));
        return null;
      case "activate":
        daemons.activate(Integer.parseInt(words[1]));
        return null;
      case "resize":
        resize(Long.parseLong(words[1]), Integer.parseInt(words[2]), Integer.parseInt(words[3]));
        return null;
      case "kill-all":
        for (ApplicationId id : daemons.context().getRMApps().keySet()) {
          client.killApplication(id);
        }
        return null;
      default:
        throw new IllegalArgumentException(words[0]);
    }
  }

  /** As the scheduler sees it. Null unless it is registered and healthy. */
  private Object node() {
    SchedulerNodeReport report = daemons.context().getScheduler().getNodeReport(NODE);
    if (report == null) {
      return null;
    }
    Resource total = daemons.context().getScheduler().getSchedulerNode(NODE).getTotalResource();
    Map<String, String> attributes = new TreeMap<>();
    daemons
        .context()
        .getNodeAttributesManager()
        .getAttributesForNode(NODE.getHost())
        .keySet()
        .forEach(
            it -> attributes.put(it.getAttributeKey().getAttributeName(), it.getAttributeValue()));
    return Map.of(
        "memory", total.getMemorySize(),
        "vcores", total.getVirtualCores(),
        "containers", report.getNumContainers(),
        "attributes", attributes);
  }

  private void resize(long memory, int vcores, int timeout) throws Exception {
    ResourceOption size = ResourceOption.newInstance(Resource.newInstance(memory, vcores), timeout);
    UpdateNodeResourceRequest request = UpdateNodeResourceRequest.newInstance(Map.of(NODE, size));
    daemons.context().getRMAdminService().updateNodeResource(request);
  }

  private String submit(String queue, int priority) throws Exception {
    ApplicationSubmissionContext job = client.createApplication().getApplicationSubmissionContext();
    job.setQueue(queue);
    job.setPriority(Priority.newInstance(priority));
    job.setResource(Master.SIZE);
    job.setAMContainerSpec(Master.workload());
    return client.submitApplication(job).toString();
  }

  private RMApp application(String id) {
    return daemons.context().getRMApps().get(ApplicationId.fromString(id));
  }

  private static Object describe(RMApp application) {
    RMAppAttempt attempt = application.getCurrentAppAttempt();
    boolean launched =
        attempt != null && attempt.getAppAttemptState() == RMAppAttemptState.LAUNCHED;
    return Map.of(
        "outcome", application.getFinalApplicationStatus(),
        "diagnostics", application.getDiagnostics().toString(),
        "attempts", application.getAppAttempts().size(),
        "launched", launched ? attempt.getMasterContainer().getId().toString() : false);
  }

  private Master master(String id) throws Exception {
    if (!masters.containsKey(id)) {
      masters.put(id, new Master(application(id).getCurrentAppAttempt(), conf));
    }
    return masters.get(id);
  }
}
