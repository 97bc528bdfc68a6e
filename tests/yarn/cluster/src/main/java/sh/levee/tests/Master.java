package sh.levee.tests;

import java.security.PrivilegedExceptionAction;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.protocolrecords.AllocateResponse;
import org.apache.hadoop.yarn.api.records.Container;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.ContainerStatus;
import org.apache.hadoop.yarn.api.records.Priority;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.client.api.AMRMClient;
import org.apache.hadoop.yarn.client.api.AMRMClient.ContainerRequest;
import org.apache.hadoop.yarn.client.api.NMClient;
import org.apache.hadoop.yarn.client.api.NMTokenCache;
import org.apache.hadoop.yarn.server.resourcemanager.rmapp.attempt.RMAppAttempt;

/**
 * Speaks for an application master whose container holds only a workload.
 *
 * <p>It uses that master's own token and the real protocol, and spares the guest a JVM.
 */
final class Master {
  /** The least that the scheduler gives. */
  static final Resource SIZE = Resource.newInstance(256, 1);

  private final AMRMClient<ContainerRequest> scheduler = AMRMClient.createAMRMClient();
  private final NMClient node = NMClient.createNMClient();
  private final UserGroupInformation user;
  private final List<ContainerRequest> wanted = new ArrayList<>();
  private final List<String> started = new ArrayList<>();
  private final Map<String, Object> ended = new TreeMap<>();

  Master(RMAppAttempt attempt, Configuration conf) throws Exception {
    user = UserGroupInformation.createRemoteUser(attempt.getAppAttemptId().toString());
    user.addToken(attempt.getAMRMToken());
    NMTokenCache tokens = new NMTokenCache();
    scheduler.setNMTokenCache(tokens);
    node.setNMTokenCache(tokens);
    node.init(conf);
    node.start();
    act(
        () -> {
          scheduler.init(conf);
          scheduler.start();
          return scheduler.registerApplicationMaster("", 0, "");
        });
  }

  static ContainerLaunchContext workload() {
    List<String> command = List.of("/opt/levee/load container");
    return ContainerLaunchContext.newInstance(Map.of(), Map.of(), command, null, null, null);
  }

  void ask(long megabytes) {
    // Requests of one priority must have one size.
    Priority priority = Priority.newInstance((int) (megabytes / SIZE.getMemorySize()));
    ContainerRequest request =
        new ContainerRequest(Resource.newInstance(megabytes, 1), null, null, priority);
    wanted.add(request);
    scheduler.addContainerRequest(request);
  }

  /** Starts what has been allocated, and reports all that has started and ended so far. */
  Map<String, Object> heartbeat() throws Exception {
    AllocateResponse response = act(() -> scheduler.allocate(0));
    for (Container container : response.getAllocatedContainers()) {
      if (wanted.isEmpty()) {
        scheduler.releaseAssignedContainer(container.getId());
        continue;
      }
      scheduler.removeContainerRequest(wanted.remove(0));
      node.startContainer(container, workload());
      started.add(container.getId().toString());
    }
    for (ContainerStatus it : response.getCompletedContainersStatuses()) {
      Object end = Map.of("status", it.getExitStatus(), "diagnostics", it.getDiagnostics());
      ended.put(it.getContainerId().toString(), end);
    }
    return Map.of("started", started, "ended", ended);
  }

  private <T> T act(PrivilegedExceptionAction<T> action) throws Exception {
    return user.doAs(action);
  }
}
