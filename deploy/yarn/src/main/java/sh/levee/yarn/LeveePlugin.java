package sh.levee.yarn;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.nio.file.attribute.PosixFilePermissions;
import org.apache.hadoop.yarn.api.records.ContainerExitStatus;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.server.nodemanager.ContainerStateTransitionListener;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.Container;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ContainerEvent;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ContainerImpl;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ContainerState;
import org.newsclub.net.unix.AFUNIXServerSocket;
import org.newsclub.net.unix.AFUNIXSocket;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Lets root end a container as PREEMPTED, which applications do not count as a failure.
 *
 * <p>A client of the Unix socket sends one line, {@code ping} or {@code evict ID REASON}, and gets
 * one back: {@code ok}, or why not. No failure here stops the NodeManager.
 */
public final class LeveePlugin implements ContainerStateTransitionListener {
  private static final Logger LOG = LoggerFactory.getLogger(LeveePlugin.class);
  private static final String SOCKET_KEY = "levee.plugin.socket";
  private static final String DEFAULT_SOCKET = "/run/hadoop-yarn/levee.sock";
  private static final int PATIENCE_MS = 2000;

  @Override
  public void init(Context context) {
    String socket = context.getConf().getTrimmed(SOCKET_KEY, DEFAULT_SOCKET);
    Thread thread = new Thread(() -> listen(socket, context), "levee-plugin");
    thread.setDaemon(true);
    // The NodeManager's own handler would end the process.
    thread.setUncaughtExceptionHandler((dead, error) -> LOG.error("Levee's plug-in ended", error));
    thread.start();
  }

  private static void listen(String socket, Context context) {
    Path path = Paths.get(socket).toAbsolutePath();
    try (AFUNIXServerSocket server = bind(path)) {
      LOG.info("Levee's plug-in listens on {}", path);
      while (!server.isClosed()) {
        try (AFUNIXSocket client = server.accept()) {
          client.setSoTimeout(PATIENCE_MS);
          client.getOutputStream().write((answer(client, context) + "\n").getBytes(UTF_8));
        } catch (IOException | RuntimeException error) {
          LOG.warn("A request to Levee's plug-in failed: {}", error.toString());
          Thread.sleep(10);
        }
      }
    } catch (IOException | InterruptedException error) {
      LOG.error("Levee's plug-in cannot listen on {}, which {} names", path, SOCKET_KEY, error);
    }
  }

  private static AFUNIXServerSocket bind(Path path) throws IOException {
    Files.createDirectories(path.getParent());
    Files.deleteIfExists(path);
    AFUNIXServerSocket server = AFUNIXServerSocket.bindOn(path, true);
    Files.setPosixFilePermissions(path, PosixFilePermissions.fromString("rw-------"));
    return server;
  }

  private static String answer(AFUNIXSocket client, Context context) throws IOException {
    // The socket's mode lets in the NodeManager's own user, as whom containers may run.
    if (client.getPeerCredentials().getUid() != 0) {
      return "only root may ask";
    }
    String line =
        new BufferedReader(new InputStreamReader(client.getInputStream(), UTF_8)).readLine();
    String[] words = String.valueOf(line).split(" ", 3);
    if (words.length == 3 && words[0].equals("evict")) {
      return evict(context.getContainers().get(ContainerId.fromString(words[1])), words[2]);
    }
    return words[0].equals("ping") ? "ok" : "no such request";
  }

  /** Once this returns the event is queued, and its status stands however the processes end. */
  private static String evict(Container container, String reason) {
    if (container == null) {
      return "no such container";
    }
    container.sendKillEvent(ContainerExitStatus.PREEMPTED, reason);
    return "ok";
  }

  @Override
  public void preTransition(ContainerImpl container, ContainerState before, ContainerEvent event) {}

  @Override
  public void postTransition(
      ContainerImpl container, ContainerState before, ContainerState after, ContainerEvent event) {}
}
